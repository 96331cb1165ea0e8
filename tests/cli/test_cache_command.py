"""`tvm-passes cache`"""

import os

import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has two builds, a note, and a file of the user's."""
    (path := tmp_path / "[red]cache").mkdir(0o700)
    for key, suffix, size in ("a", "so", 2_000_000), ("b", "so", 499_000), ("c", "json", 1000):
        (path / f"{key * 64}.{'0' * 8}.{suffix}").write_bytes(bytes(size))
    (path / "mine.so").write_bytes(bytes(1_000_000))
    monkeypatch.setenv("TVM_PASSES_CACHE", str(path))
    return path


def test_it_shows_the_folder_the_builds_and_the_limit(cli, folder):
    lines = f"Folder: {folder}\nBuilds: 2\nSize: 2.5 MB, with a limit of 4.0 GB\n"
    assert cli("cache") == (0, lines, "")


@pytest.mark.parametrize("line", ["cache --clear", "cache clear"])
def test_clearing_leaves_other_files(cli, folder, line):
    code, out, _ = cli(line)
    assert (code, "Builds removed: 2 (2.5 MB)" in out) == (0, True)
    assert os.listdir(folder) == ["mine.so"]


def test_it_says_why_the_cache_is_not_used(cli, folder, monkeypatch):
    folder.chmod(0o777)
    assert "Not used: other users can write to it" in cli("cache")[1]
    monkeypatch.setenv("TVM_PASSES_CACHE", "")
    assert "The cache is off" in cli("cache --clear")[1]
    assert len(os.listdir(folder)) == 4


def test_a_missing_folder_is_not_made(cli, monkeypatch):
    monkeypatch.setenv("TVM_PASSES_CACHE", "absent")
    assert ("Builds: 0" in cli("cache")[1], cli("cache clear")[0]) == (True, 0)
    assert not os.path.exists("absent")
