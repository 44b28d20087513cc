"""A client joins the README's square through the MCP server."""

import asyncio

from mcp import Client, StdioServerParameters


async def main() -> None:
    arguments = ["--location", "team.square", "--as", "tester", "mcp-server"]
    async with Client(StdioServerParameters(command="square", args=arguments)) as client:
        joined = await client.call_tool("join", {})
    assert joined.structured_content["context"] == "We ship 2.0 today."


asyncio.run(main())
