"""Frames carry the editor's own names for files, and a wrong mapping gets the right one offered."""

import json
import re

import pytest

from distdebug.mux.client.paths import EditorPaths

from harness import wait_until


@pytest.fixture
def tree(tmp_path):
    """`link` and `real` are one folder. Returns a function that puts the tree's root in for `@`."""
    for name in ("train.py", "lib/model.py", "lib/deep/layer.py"):
        (tmp_path / "real" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "real" / name).touch()
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "alias.py").symlink_to("real/train.py")
    return lambda path: path.replace("@", str(tmp_path))


def paths_for(tree, *mapping):
    mappings = [{"localRoot": mapping[0], "remoteRoot": tree(mapping[1])}] if mapping else []
    return EditorPaths(lambda: {"pathMappings": mappings})


@pytest.mark.parametrize(
    ("mapping", "named", "in_job", "shown"),
    [
        ((), "", "@/link/train.py", "@/link/train.py"),
        ((), "@/link/train.py", "@/real/train.py", "@/link/train.py"),
        ((), "@/real/train.py", "@/link/train.py", "@/real/train.py"),
        ((), "@/link/lib/deep/layer.py", "@/real/train.py", "@/link/train.py"),
        ((), "/@/link/train.py", "@/real/train.py", "/@/link/train.py"),
        ((), "@/alias.py", "@/real/train.py", "@/alias.py"),
        ((), "@/alias.py", "@/real/lib/model.py", "@/real/lib/model.py"),
        ((), "@/link/train.py", "@/really/train.py", "@/really/train.py"),
        ((), "@/link/train.py", "<string>", "<string>"),
        (("/me", "@/link"), "", "@/real/lib/model.py", "/me/lib/model.py"),
        (("/me/", "@/real/"), "", "@/link/train.py", "/me/train.py"),
        (("/me", "@/real"), "", "/usr/lib/os.py", "/usr/lib/os.py"),
        (("C:\\me", "@/link"), "", "@/real/lib/model.py", "C:\\me\\lib\\model.py"),
    ],
)
def test_the_name_that_is_shown(tree, mapping, named, in_job, shown):
    paths = paths_for(tree, *mapping)
    paths.learn(tree(named))
    assert paths.shown(tree(in_job)) == tree(shown)


@pytest.mark.parametrize(
    ("mapping", "named", "advice"),
    [
        ((), "/me/lib/model.py", '[{"localRoot": "/me", "remoteRoot": "@/real"}]'),
        (("/me", "/srv"), "/me/train.py", "no file /srv/train.py, but has @/real/train.py; set"),
        (("c:\\me", "/srv"), "C:\\me\\train.py", "no file /srv/train.py, but has"),
        ((), "C:\\me\\lib\\model.py", '"localRoot": "C:\\\\me", "remoteRoot": "@/real"'),
        ((), "/me/other.py", "no file /me/other.py; it runs in @/real/lib. If the file is"),
    ],
)
def test_a_missing_file_is_explained(tree, mapping, named, advice):
    folders = [tree("@/real/lib"), tree("@/real")]
    assert tree(advice) in paths_for(tree, *mapping).explain_missing(named, folders)


def test_the_offered_mapping_works_also_through_a_symlink(plain, launch, connect, tmp_path):
    script = plain("while True:\n    time.sleep(0.01)  # @loop", name="real/train.py")
    (tmp_path / "link").symlink_to("real")
    job = launch("-n", 2, "--debug-rank", 0, "--port", 0, script)
    mine = "/laptop/project/train.py"

    def attach(mappings, path=mine):
        editor = connect(job.port)
        editor.request("initialize")
        editor.request("attach", pathMappings=mappings)
        editor.event("initialized")
        points = [{"line": script.line("loop")}]
        answer = editor.request("setBreakpoints", source={"path": path}, breakpoints=points)
        editor.request("configurationDone")
        return editor, answer["breakpoints"][0]

    editor, point = attach([{"localRoot": "/laptop/project", "remoteRoot": "/wrong"}])
    assert not point["verified"]
    assert f"no file /wrong/train.py, but has {script.path}" in point["message"]
    assert point["message"] in editor.console
    editor.request("disconnect")

    offered = json.loads(re.search(r"\[.*\]", point["message"])[0])
    linked = [{"localRoot": "/laptop/project", "remoteRoot": str(tmp_path / "link")}]
    for mappings, path in [(offered, mine), (linked, mine), ([], str(tmp_path / "link/train.py"))]:
        editor, _ = attach(mappings, path)
        editor.stop(0)
        source = editor.stack(0)[0]["source"]
        assert (source["path"], source["sourceReference"]) == (path, 0)
        (running, *_) = wait_until(lambda editor=editor: editor.stack(1), "rank 1's stack")
        assert running["source"]["path"] == path
        editor.request("disconnect")
