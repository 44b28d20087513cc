"""The examples on a page of the manual."""

import re

FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def script_of(page):
    return "\n\n".join(code for language, code in FENCED.findall(page.read_text()) if language == "python")
