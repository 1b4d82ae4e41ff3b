import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.staging import selection

FILES = ["a.py", "b.bin", "data/a.py", "data/b.bin", "data/deep/c.txt", "logs/c.txt"]
RULES = st.lists(
    st.sampled_from(["*.bin", "!b.bin", "/a.py", "data/", "deep", "data/*", "!data/deep", "**/c.*", "# a.py"])
)


@settings(max_examples=40)
@given(RULES, RULES, RULES, st.sampled_from(["\n", "\r\n"]))
def test_the_files_that_are_sent_are_those_that_git_would_add(tmp_path_factory, above, own, below, newline):
    root = tmp_path_factory.mktemp("project")
    for name in ["job.py", *FILES]:
        (root / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "job" / name).touch()
    for folder, rules in {"": above, "job": own, "job/data": below}.items():
        (root / folder / ".gitignore").write_bytes(newline.join(rules).encode("utf-8-sig"))
    subprocess.run(["git", "init", "--quiet", root], check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard"], cwd=root / "job", text=True
    )
    assert (
        sorted(
            str(path.relative_to(root / "job"))
            for path in selection.files(root / "job", [root / "job/job.py"])
        )
        == listed.split()
    )
