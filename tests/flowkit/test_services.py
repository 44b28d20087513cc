import asyncio
import json
import os
import re
import select
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from flowkit.authority.capabilities import Ceiling
from flowkit.authority.effects import Effects
from flowkit.workspace import CapabilityDenied, CommandFailed, CommandTimedOut, Files, Tree
from flowkit.workspace.services import Services
from tools.harness.processes import PATIENCE, eventually, output_of


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work/src").mkdir(parents=True)
    (tmp_path / "work/dist").mkdir()
    (tmp_path / "work/src/a.txt").write_text("a")
    (tmp_path / "secret").write_text("secret")
    return (tmp_path / "work").resolve()


@pytest.fixture
def granted(root):
    return lambda *patterns, **options: Services(root, Ceiling().narrow(patterns), **options)


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Call a service's method, or its twin."""

    def call(service, method, *arguments, **options):
        if request.param == "sync":
            return getattr(service, method)(*arguments, **options)
        return asyncio.run(getattr(service, f"a{method}")(*arguments, **options))

    return call


@pytest.fixture
def server(monkeypatch):
    """A site that notes each request, and redirects `/open/to/<target>`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.seen.append(self.path)
            _, redirects, target = self.path.partition("/open/to/")
            self.send_response(302 if redirects else 200)
            self.send_header("Location", unquote(target))
            self.end_headers()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.seen, site.url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


@pytest.fixture
def jj_calls(tmp_path, monkeypatch):
    """Put a stand-in for jj on PATH, and give a function that returns its calls."""
    log, program = tmp_path / "calls", tmp_path / "bin/jj"
    log.touch()
    program.parent.mkdir()
    note = (
        f"import json, sys; print(json.dumps(sys.argv[3:]), file=open({str(log)!r}, 'a')); print(end='abc')"
    )
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-Sc", note])} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def test_granted_file_operations_work(granted, root, call):
    fs = granted("fs:read:src/**", "fs:*:dist/**").fs
    call(fs, "write_text", "dist/deep/b.txt", call(fs, "read_text", "src/a.txt") + "é")
    call(fs, "rename", "dist/deep", "dist/moved")
    call(fs, "mkdir", "dist/empty")
    assert call(fs, "listdir", "dist") == ["empty", "moved"]
    assert call(fs, "read_bytes", root / "dist/moved/b.txt") == "aé".encode()
    call(fs, "remove", "dist", recursive=True)
    assert not call(fs, "exists", "dist")
    with pytest.raises(CapabilityDenied):
        call(fs, "write_bytes", "src/a.txt", b"")


def test_text_saved_with_a_bom_and_crlf_reads_like_a_clean_file(granted, root):
    (root / "notes").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert granted("*").fs.read_text("notes") == "one\ntwo\n"


def test_a_refusal_names_the_capability_that_would_allow_it(granted, root):
    with pytest.raises(CapabilityDenied) as raised:
        granted("fs:read:**").fs.write_text("new/file", "")
    assert not (root / "new").exists()
    granted(raised.value.capability).fs.write_text("new/file", "")
    assert (root / "new/file").exists()


@pytest.mark.parametrize(
    "path", ["../secret", "dist/../../secret", "dist/file", "dist/up/secret", "dist/dangling"]
)
def test_dots_and_links_do_not_lead_out_of_a_grant(granted, root, path):
    (root / "dist/file").symlink_to("../../secret")
    (root / "dist/up").symlink_to("../..")
    (root / "dist/dangling").symlink_to("../../new")
    fs = granted("fs:*:dist/**").fs
    for operation in (fs.read_bytes, fs.exists, fs.listdir, fs.mkdir, lambda path: fs.write_text(path, "")):
        with pytest.raises(CapabilityDenied):
            operation(path)
    assert (root.parent / "secret").read_text() == "secret"


def test_writing_and_removing_spare_what_a_link_shares(granted, root):
    (root / "dist/hard").hardlink_to(root.parent / "secret")
    (root / "dist/hard").chmod(0o750)
    (root / "dist/soft").symlink_to(root.parent)
    fs = granted("fs:write:dist/**").fs
    fs.write_text("dist/hard", "new")
    assert (root / "dist/hard").stat().st_mode & 0o777 == 0o750
    fs.remove("dist/soft", recursive=True)
    assert (root.parent / "secret").read_text() == "secret"


def test_a_file_that_may_not_be_read_cannot_be_moved_into_view(granted):
    with pytest.raises(CapabilityDenied, match="fs:read:src"):
        granted("fs:write:**", "fs:read:dist/**").fs.rename("src", "dist/src")


def test_groups_may_spell_a_path_differently_but_names_above_the_workspace_do_not_count(granted, root):
    ceiling = Ceiling().narrow([f"fs:read:{root}/**"]).narrow(["fs:read:src/*"])
    assert Services(root, ceiling).fs.read_text("src/a.txt") == "a"
    with pytest.raises(CapabilityDenied):
        granted("fs:read:*/work/*").fs.read_text("src/a.txt")


def test_a_missing_file_is_named_in_full(granted, root):
    with pytest.raises(FileNotFoundError) as raised:
        granted("*").fs.read_text("no/such")
    assert raised.value.filename == str(root / "no/such")


@pytest.mark.parametrize(
    ("by", "strict", "loose"),
    [
        ("effects", Effects(reads=["src/**"], writes=["dist/**"]), Effects(mode="expected")),
        ("files", Files(reads=["src/*.txt"], writes=[Tree("dist")]), Files(mode="expected")),
    ],
)
def test_strict_declarations_bind_the_file_service(granted, by, strict, loose):
    fs = granted("*", **{by: strict}).fs
    fs.write_text("dist/a", fs.read_text(f"src/{fs.listdir('src')[0]}"))
    for operation in (lambda: fs.write_text("src/a.txt", ""), lambda: fs.read_text("../secret")):
        with pytest.raises(CapabilityDenied) as raised:
            operation()
        assert raised.value.by == by
    assert granted("*", **{by: loose}).fs.read_text("../secret") == "secret"


def test_a_granted_program_runs_in_the_workspace_without_a_shell(granted, call):
    spawn = granted("proc:spawn:echo *", "proc:spawn:cat *").spawn
    assert call(spawn, "run", ["echo", "$HOME; touch x"]).text == "$HOME; touch x\n"
    assert call(spawn, "run", ["cat", "src/a.txt", "-"], input="b").stdout == b"ab"
    assert call(spawn, "run", ["cat"]).stdout == b""
    with pytest.raises(CapabilityDenied, match="proc:spawn:touch x"):
        call(spawn, "run", ["touch", "x"])


def test_the_environment_and_the_folder_cannot_change_what_a_grant_runs(granted):
    spawn = granted("proc:spawn:./src/*", "proc:spawn:printenv *", "proc:spawn:$MODE").spawn
    assert spawn.run(["printenv", "MODE"], env={"MODE": "fast"}).text == "fast\n"
    for argv, options in [
        (["printenv"], {"env": {"PATH": "dist"}}),
        (["printenv"], {"cwd": ".."}),
        (["./src/../dist/tool"], {}),
        (["./src/tool"], {"cwd": "dist"}),
    ]:
        with pytest.raises(CapabilityDenied):
            spawn.run(argv, **options)


def test_a_failing_program_reports_its_status_and_stderr(granted, call):
    argv = ["sh", "-c", r"printf 'bad\033[2J' >&2; exit 3"]
    with pytest.raises(CommandFailed) as raised:
        call(granted("*").spawn, "run", argv)
    assert (raised.value.exit_code, raised.value.stderr) == (3, r"bad\x1b[2J")
    assert call(granted("*").spawn, "run", argv, check=False).exit_code == 3


def test_a_timeout_ends_a_program(granted, call):
    with pytest.raises(CommandTimedOut):
        call(granted("*").spawn, "run", ["sh", "-c", "sleep 600 & wait"], timeout=0.05)


@pytest.mark.parametrize("turns", range(6))
def test_cancelling_ends_a_programs_children_however_early_it_comes(granted, root, turns):
    os.mkfifo(root / "alive")
    script = "exec > alive; sleep 60 & echo up; wait"

    async def start_and_cancel(pipe):
        task = asyncio.create_task(granted("*").spawn.arun(["sh", "-c", script]))
        # Blocking keeps the loop at the turn in which the program was started.
        while not (select.select([pipe], [], [], 0.05)[0] and pipe.read()):
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=PATIENCE)
        return task.cancelled()

    with os.fdopen(os.open(root / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        assert asyncio.run(start_and_cancel(pipe))
        eventually(lambda: pipe.read() == b"")  # No writer is left.


def test_a_program_that_does_not_exist_is_named(granted, call):
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        call(granted("*").spawn, "run", ["no-such-program"])


def test_each_redirect_is_checked_before_it_is_sent(granted, server, call):
    http = granted(f"net:get:{server.url}/open/**").http
    assert call(http, "get", f"{server.url}/open/to/%2Fopen%2Fpage").url.path == "/open/page"
    with pytest.raises(CapabilityDenied) as raised:
        call(http, "get", f"{server.url}/open/to/%2Fclosed")
    assert raised.value.capability == f"net:get:{server.url}/closed"
    assert "/closed" not in server.seen


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_star_in_a_host_reaches_this_machine_only_with_net_private(granted, root, server, call, host):
    url = server.url.replace("127.0.0.1", host)
    narrowed = Services(root, Ceiling().narrow(["net:*:**"]).narrow(["net:get:http://*/**"]))
    for services in (granted("net:get:**"), narrowed):
        with pytest.raises(CapabilityDenied) as raised:
            call(services.http, "get", url)
        assert raised.value.capability == f"net:private:{url}/**"
    with pytest.raises(CapabilityDenied, match="net:get"):
        call(granted("net:private:**").http, "get", url)
    assert server.seen == []
    for patterns in (["net:get:**", raised.value.capability], [f"net:get:{url}/**"], ["*"]):
        assert call(granted(*patterns).http, "get", url).status_code == 200


def test_a_redirect_to_this_machine_needs_net_private_too(granted, server, call):
    elsewhere = quote(server.url.replace("127.0.0.1", "localhost") + "/closed", safe="")
    with pytest.raises(CapabilityDenied, match="net:private:http://localhost"):
        call(
            granted("net:get:**", f"net:private:{server.url}/**").http,
            "get",
            f"{server.url}/open/to/{elsewhere}",
        )
    assert "/closed" not in server.seen


def test_writing_methods_need_their_own_capability(granted, server, call):
    with pytest.raises(CapabilityDenied, match="net:post"):
        call(granted("net:get:**").http, "request", "delete", server.url)
    assert call(granted("net:post:**", "net:private:**").http, "post", server.url).status_code == 200
    assert server.seen == ["/"]


@pytest.mark.parametrize(
    ("path", "headers"),
    [("/open/../closed", {}), ("/open/%2e%2e/closed", {}), ("/open/", {"Host": "b.test"}), ("/.a.test/", {})],
)
def test_a_url_cannot_be_dressed_up_as_a_granted_one(granted, server, path, headers):
    http = granted(f"net:get:{server.url}/open/**", "net:get:http://*.a.test/**").http
    with pytest.raises(CapabilityDenied):
        http.get(server.url + path, headers=headers)
    assert server.seen == []


def test_a_refusal_keeps_credentials_and_queries_out_of_the_record(granted, server):
    with pytest.raises(CapabilityDenied) as raised:
        granted().http.get(server.url.replace("//", "//me:hunter2@"), params={"key": "hunter2"})
    assert raised.value.capability == f"net:get:{server.url}/?*"


def test_a_missing_extra_names_its_install_command():
    source = """
        import sys
        sys.modules["httpx"] = None
        from flowkit.authority.capabilities import Ceiling
        from flowkit.workspace.services import Services
        try:
            Services(".", Ceiling()).http
        except ModuleNotFoundError as error:
            print(error)
    """
    assert re.search(r"needs the extra `http`: run .* pip install .*httpx", output_of(source))


def test_jj_operations_are_granted_one_by_one_and_arguments_stay_values(granted, jj_calls, call):
    jj = granted("jj:snapshot:.", "jj:restore:**", "jj:workspace-add:**").jj
    assert call(jj, "snapshot") == "abc"
    call(jj, "restore", "--help")
    with pytest.raises(CapabilityDenied, match="jj:revert"):
        call(jj, "revert", "abc")
    with pytest.raises(CapabilityDenied, match="fs:write"):
        call(jj, "workspace_add", "lane", "lane")
    assert jj_calls()[1:] == [["restore", "--from=--help"]]


@pytest.mark.parametrize(
    ("method", "arguments", "grant", "words"),
    [
        ("root", [], "root", ["root"]),
        ("status", [], "status", ["status"]),
        ("operation", [], "status", ["operation", "log", "--limit=1", "--no-graph", "--template=id"]),
        ("diff", ["a", "b"], "diff", ["diff", "--git", "--from=a", "--to=b"]),
        ("op_restore", ["7"], "op-restore", ["operation", "restore", "--", "7"]),
        ("revert", ["a"], "revert", ["revert", "--revisions=a", "--insert-before=@"]),
        ("workspace_forget", ["lane"], "workspace-forget", ["workspace", "forget", "--", "lane"]),
    ],
)
def test_each_jj_method_needs_its_grant_and_runs_its_command(
    granted, jj_calls, call, method, arguments, grant, words
):
    with pytest.raises(CapabilityDenied, match=f"jj:{grant}"):
        call(granted("jj:snapshot:**").jj, method, *arguments)
    call(granted(f"jj:{grant}:**").jj, method, *arguments)
    assert jj_calls() == [words]


def test_jj_adds_a_working_copy_where_the_step_may_write(granted, root, jj_calls, call):
    call(granted("jj:workspace-add:**", "fs:write:lane/**").jj, "workspace_add", "second", "lane")
    assert jj_calls() == [["workspace", "add", "--name=second", "--", str(root / "lane")]]
