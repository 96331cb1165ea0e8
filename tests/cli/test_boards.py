"""The commands, for other machines. The board is an sshd that a test starts on loopback."""

import os
import platform
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import onnx
import pytest

from tvm_passes import Error, target
from tvm_passes.compare.net import Net
from tvm_passes.deploy import device, ssh

COMMAND = 'sh -c "$SSH_ORIGINAL_COMMAND"'


@pytest.fixture
def board(tmp_path_factory, monkeypatch):
    """Makes `ssh board` reach that server, and yields the server's temporary folder.

    The file `login` beside that folder stands for the user's shell and its start-up files.
    """
    home = tmp_path_factory.mktemp("ssh")
    for key in "host", "user":
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (scratch := home / "tmp").mkdir()
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    (home / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {home}/user.pub\nPasswordAuthentication no\nPermitUserRC no\n"
        f"SetEnv TMPDIR={scratch}\nBanner {home}/banner\nForceCommand . {home}/login\n"
    )
    (home / "banner").write_text("Authorised users only. " * 30)
    (home / "login").write_text(COMMAND)
    (home / "client").write_text(
        f"HostName 127.0.0.1\nPort {port}\nUserKnownHostsFile {home}/known\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nHost board\nIdentityFile {home}/user\n"
        f"Host stranger\nIdentityFile {home}/host\n"
    )
    client = shlex.join([shutil.which("ssh"), "-F", str(home / "client")])
    (home / "ssh").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (home / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=os.pathsep)
    (log := home / "log").touch()
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", home / "server", "-E", log]) as server:
        try:
            while "listening" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            yield scratch
        finally:
            server.terminate()


def test_verify_and_bench_over_ssh_leave_nothing_on_the_board(cli, board):
    code, out, _ = cli("verify model.onnx --input x.npy --ssh board")
    assert code == 0
    assert "on board" in out
    assert "The results match" in out
    code, out, _ = cli("bench model.onnx --input x.npy --ssh board --rounds 3")
    assert (code, "Runs: 3" in out) == (0, True)
    (row,) = (line.split() for line in out.splitlines() if "tvm-passes" in line)
    assert float(row[1]) > 0
    assert float(row[-1]) < 1e-5
    assert not list(board.iterdir())


def test_several_shapes_on_a_board(cli, board):
    shapes = "--input-shape 1,3,8,8 --input-shape 2,3,8,8"
    code, out, _ = cli(f"bench model.onnx {shapes} --ssh board --rounds 2")
    assert (code, out.count("For a=b="), out.count("Runs: 2")) == (0, 2, 2)
    errors = [float(line.split()[-1]) for line in out.splitlines() if "tvm-passes" in line]
    assert max(errors) < 1e-5
    assert not list(board.iterdir())


def test_what_the_boards_shell_prints_is_left_out(board, tmp_path):
    noise = r"yes Welcome | head -n 100; printf '\377\0no newline'"
    (board.parent / "login").write_text(
        f'noise() {{ {noise}; }}; noise; noise >&2; echo "$SSH_ORIGINAL_COMMAND"\n'
        f"{COMMAND}; status=$?; noise; noise >&2; exit $status"
    )
    (tmp_path / "x").write_bytes(content := bytes(range(256)))
    prefix = ssh.prefix("board")
    assert ssh.machine("", prefix) == platform.machine()
    got = ssh.exchange("", prefix, tmp_path, ["sh", "-c", "cp x y; echo 1.5"], ["y"])
    assert got == {"printed": b"1.5\n", "y": content}
    with pytest.raises(Error, match=r"^failed \(exit status 3\): no memory$"):
        ssh.exchange("failed", prefix, tmp_path, ["sh", "-c", "echo no memory >&2; exit 3"], [])
    assert not list(board.iterdir())


def test_an_account_that_runs_no_commands_is_quoted(board):
    (board.parent / "login").write_text("echo Please log in as pi.")
    with pytest.raises(Error, match="Please log in as pi"):
        ssh.machine("", ssh.prefix("board"))


def test_a_board_that_calls_itself_arm64_may_run_32_bit_programs(board):
    (uname := board.parent / "uname").write_text("#!/bin/sh\necho arm64")
    uname.chmod(0o755)
    (board.parent / "login").write_text(f"PATH={board.parent}:$PATH {COMMAND}")
    device.check_board(device.board("board"), target("armv7"))
    with pytest.raises(Error, match="the CPU on board is aarch64"):
        device.check_board(device.board("board"), target("riscv64"))


def test_an_output_whose_size_depends_on_the_data(cli, board):
    net = Net()
    onnx.save(net.model(net.op("NonZero", net.relu(net.input(2, 3, 8, 8)))), "open.onnx")
    assert "Runs: 3" in cli("bench open.onnx --ssh board --rounds 3")[1]
    assert "[4, ?], with a capacity of [4, 384]" in cli("compile open.onnx -o out/")[1]
    assert cli("verify open.onnx --library out/libopen.so --ssh board")[0] == 0
    assert "a capacity of [4, 9]" in cli("compile open.onnx -o out/ --capacity 9")[1]
    assert "capacity is 9" in cli("verify open.onnx --library out/libopen.so")[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ssh stranger", "Permission denied"),
        ("--ssh board --target riscv64", "the target is riscv64, and the CPU on board is"),
        ("--ssh=-V", "takes a host such as"),
    ],
)
def test_the_wrong_board(cli, board, options, message):
    code, out, err = cli(f"verify model.onnx --input x.npy {options}")
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_verify_under_qemu_passes_and_finds_a_difference(cli):
    net = Net()
    vectors = map(net.constant, ([1, 1], [0, 0], [0, 0], [0, 1]))
    onnx.save(net.model(net.op("BatchNormalization", net.input(4, 2), *vectors)), "dead.onnx")
    code, out, _ = cli("verify dead.onnx --target raspberry-pi-4")
    assert code == 0
    assert "under qemu-aarch64 -cpu cortex-a72" in out
    assert cli("verify dead.onnx --target raspberry-pi-4 --zero-variance repair")[0] == 1


def test_compile_writes_a_bundle_and_says_what_it_needs(cli):
    code, out, _ = cli("compile model.onnx -o out/ --input x.npy --name My-Net --threads 5")
    assert code == 0
    names = ["Makefile", "libmy_net.a", "libmy_net.so", "my_net.h", "my_net_example.c"]
    assert set(os.listdir("out")) == {*names, "my_net.py", "my_net.cmake", "CMakeLists.txt"}
    assert "MY_NET_MAX_THREADS 5" in Path("out/my_net.h").read_text()
    assert f"Storage: {os.path.getsize('out/libmy_net.so') / 1e3:.0f} kB" in out
    assert "RAM: " in out
    assert cli("compile model.onnx -o out --input x.npy")[0] == 0
    assert {*names, "model.h"} <= set(os.listdir("out"))


def test_targets_says_what_this_machine_can_do(cli, tmp_path, monkeypatch):
    def row(name):
        code, out, _ = cli("targets")
        assert code == 0
        return next(line.split()[1:3] for line in out.splitlines() if f" {name} " in line), out

    assert row("raspberry-pi-4")[0] == ["ziglang", "emulated"]
    assert row("host")[0][1] == "yes"
    monkeypatch.setenv("PATH", str(tmp_path))
    answers, out = row("riscv64")
    assert answers == ["ziglang", "no"]
    assert "install the package qemu-user" in out
