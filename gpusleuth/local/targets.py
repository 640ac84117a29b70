"""What `trace` follows: a command that it starts or a running process, until told to stop."""

import os
import pwd
import re
import shutil
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.live import proc

KILL_AFTER_S = 10.0
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL = 0x80


def account_for(user: str | None) -> pwd.struct_passwd | None:
    """Whom to run a command as, if not ourselves: `user`, else whoever ran sudo."""
    wanted = user or (os.environ.get("SUDO_UID") if os.geteuid() == 0 else None)
    if not wanted:
        return None
    try:
        account = pwd.getpwuid(int(wanted)) if wanted.isdecimal() else pwd.getpwnam(wanted)
    except (KeyError, ValueError, OverflowError):
        raise UserError(f"there is no user {wanted}; name one with --user") from None
    if account.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise UserError("only root can run a command as another user")
    return account


class Command:
    """Held before its exec, so that it has a pid for the probes before it makes any call.

    It forks, so make it before any thread starts.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        account: pwd.struct_passwd | None = None,
        variables: Mapping[str, str] | None = None,
        *,
        keeps_stdout: bool = True,
    ) -> None:
        self._program = arguments[0]
        if not shutil.which(self._program) and not os.path.lexists(self._program):
            hint = " (sudo resets PATH, so give its full path)" if "SUDO_UID" in os.environ else ""
            raise UserError(f"cannot run {self._program}: command not found{hint}")
        self.name = Path(self._program).name
        self._status: int | None = None
        environment = {**(variables or {}), **os.environ}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status is lost
        held, self._gate = os.pipe()
        self._failure, failed = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._gate)
            if not keeps_stdout:
                with suppress(OSError):
                    os.dup2(2, 1)
            _exec_when_released(held, failed, arguments, account, environment)
        os.close(held)
        os.close(failed)

    def forward_signals(self) -> None:
        """From now on they are the command's to obey, and we end when it does."""
        for number in _FORWARDED:
            signal.signal(number, lambda number, _: self._signal(number))
        signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_KEYS)
        threading.Thread(target=self._forward_unless_typed, daemon=True).start()

    def _forward_unless_typed(self) -> None:
        # The terminal has sent it to the command too, and to many programs a second means "abort".
        while True:
            if (info := signal.sigwaitinfo(_FROM_KEYS)).si_code != _SI_KERNEL:
                self._signal(info.si_signo)

    def _signal(self, number: int) -> None:
        if self._status is None:  # until it is reaped, the pid can be no one else's
            with suppress(OSError):
                os.kill(self.pid, number)

    def release(self) -> None:
        with suppress(BrokenPipeError):  # a signal has ended it
            os.write(self._gate, b"1")
        os.close(self._gate)
        with os.fdopen(self._failure, "rb") as failure:
            problem = failure.read().decode(errors="replace")
        if problem:
            self.wait()
            raise UserError(f"cannot run {self._program}: {problem}")

    def has_ended(self) -> bool:
        """A stop is no end. It is not reaped yet, so the sources can read how it ended."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._status is not None or os.waitid(os.P_PID, self.pid, flags) is not None

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it."""
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def end(self) -> None:
        """With its descendants, since a shell passes no signal on."""
        family = []
        for pid in proc.pids():
            with suppress(UserError):
                family += [Running(pid)] if proc.descends(pid, self.pid) else []
        deadline = time.monotonic() + KILL_AFTER_S
        for process in family:
            process.signal(signal.SIGTERM)
            process.signal(signal.SIGCONT)
        while time.monotonic() < deadline and not all(each.has_ended() for each in family):
            time.sleep(0.02)
        for process in family:
            process.signal(signal.SIGKILL)
        self.wait()


def _exec_when_released(
    held: int,
    failed: int,
    arguments: Sequence[str],
    account: pwd.struct_passwd | None,
    environment: dict[str, str],
) -> NoReturn:
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if account:
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
            name = account.pw_name
            environment |= {"HOME": account.pw_dir, "USER": name, "LOGNAME": name}
        if os.read(held, 1):  # nothing comes if the tracer has died
            os.execvpe(arguments[0], list(arguments), environment)
    except OSError as error:
        os.write(failed, str(error.strerror).encode())
    finally:
        os._exit(127)


class Running:
    def __init__(self, pid: int) -> None:
        try:
            self._stat = proc.stat(pid)
            leader = re.search(r"^Tgid:\s*(\d+)", proc.read(pid, "status"), re.MULTILINE)
        except OSError:
            raise UserError(f"there is no process {pid}") from None
        if leader and int(leader[1]) != pid:
            raise UserError(f"{pid} is a thread; its process is {leader[1]}")
        self.pid, self.name = pid, self._stat.name
        if self.has_ended():
            raise UserError(f"process {pid} has ended")

    def has_ended(self) -> bool:
        try:
            now = proc.stat(self.pid)
            # A main thread that has left before the others shows as a zombie too.
            is_gone = now.state in "ZX" and "\nThreads:\t1\n" in proc.read(self.pid, "status")
        except OSError:
            return True
        return is_gone or now.started != self._stat.started

    def signal(self, number: int) -> None:
        if not self.has_ended():
            with suppress(OSError):
                os.kill(self.pid, number)


class Stop:
    """Asked for by Ctrl-C, SIGTERM or SIGHUP."""

    def __init__(self) -> None:
        self.is_wanted = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._want)

    def _want(self, *_: object) -> None:
        self.is_wanted = True
