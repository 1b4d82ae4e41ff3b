"""A log that callbacks append to, after the script has started again."""

import builtins

import pytest

from launcher.task.keras import opened_files
from launcher.task.keras.appended_files import AppendedFiles


def append(files, path, text):
    with opened_files.watching(lambda name, _: files.note(name)), path.open("a") as file:
        file.write(text)


@pytest.mark.parametrize(
    ("found", "wanted"),
    [
        ("head\n", "head\n1\n2\n"),
        ("a longer head\n", "a longer head\n1\n2\n"),
        (None, "1\n2\n"),
        ("head\n1\n", "head\n1\n2\n"),
        ("head\n1\n2\n", "head\n1\n2\n"),
        ("head\n1\n2\nanother run's\n", "head\n1\n2\nanother run's\n"),
    ],
)
@pytest.mark.parametrize("begins_an_epoch", [False, True])
def test_missing_lines_come_back_once_and_no_other_line_goes(tmp_path, found, wanted, begins_an_epoch):
    (log := tmp_path / "log.txt").write_text("head\n")
    first, second, third, own_open = AppendedFiles(), AppendedFiles(), AppendedFiles(), builtins.open
    append(first, log, "1\n")
    append(first, log, "2\n")
    parts = first.parts()

    log.write_text(found) if found else log.unlink()
    if begins_an_epoch:
        append(second, log, "2\n")
    second.restore(parts)
    assert log.read_text() == wanted
    append(second, log, "3\n")
    parts = second.parts()

    log.write_text("head\n")
    third.restore(parts)
    assert log.read_text() == "head\n" + wanted[wanted.index("1") :] + "3\n"
    assert builtins.open is own_open
