"""Child processes from a fork server, which imports PyTorch and the package once for all of them."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lifelong.cli", "lifelong.learner", "scipy.optimize", "sklearn.datasets", __name__])


def _run_code(code, arguments, environment, stdout, stderr):
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    sys.stdout, sys.stderr = (open(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["lifelong", *arguments]
    exec(code, {"__name__": "__main__"})


class ForkedProcess:
    """Runs Python `code` with command-line `arguments`, and has the attributes of `subprocess.Popen` that tests use.

    It is unsuitable for a test of which modules are imported. Use `spawn_cli` for those.
    """

    def __init__(self, code, *arguments, env=None):
        readers, writers = zip(_CONTEXT.Pipe(duplex=False), _CONTEXT.Pipe(duplex=False), strict=True)
        environment = dict(env or os.environ)
        self._process = _CONTEXT.Process(target=_run_code, args=(code, [*map(str, arguments)], environment, *writers))
        self._process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader in readers)
        self.terminate, self.kill = self._process.terminate, self._process.kill
        for connection in (*readers, *writers):
            connection.close()

    @property
    def returncode(self):
        """The exit code, or None while the process runs."""
        return self._process.exitcode

    def communicate(self, timeout=180):
        """Return the standard output and error. The process is killed after `timeout` seconds."""
        with self.stdout, self.stderr, ThreadPoolExecutor(2) as executor:
            outputs = [executor.submit(stream.read) for stream in (self.stdout, self.stderr)]
            self._process.join(timeout)
            self.kill()
            self._process.join()
            return tuple(output.result() for output in outputs)


def fork_cli(*arguments, prelude="", env=None):
    """Start a command in a forked process, which first runs the Python code `prelude`."""
    return ForkedProcess(f"{prelude}\nfrom lifelong.cli import main\nmain()", *arguments, env=env)
