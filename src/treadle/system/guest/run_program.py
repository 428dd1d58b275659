"""What Python runs inside the sandbox, where there is no Treadle: it sets the limits, and runs a program and its test.

Its arguments are two file descriptors. The first has the settings, a receipt, the test and the program. The second is
sent `+` when the program starts, and the receipt when the test has run to its end.
"""

import io
import marshal
import os
import resource
import site
import sys


def reap() -> None:
    """The first process only waits, so that the program gets signals as usual. When it ends, Linux ends the rest."""
    if program := os.fork():
        while (ended := os.wait())[0] != program:
            pass
        status = os.waitstatus_to_exitcode(ended[1])
        os._exit(status if status >= 0 else 128 - status)


def prepare(limits: dict[str, int], packages: list[str]) -> None:
    for name, most in limits.items():
        kind = getattr(resource, name)
        given = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if given == resource.RLIM_INFINITY else min(most, given),) * 2)
    sys.path += packages
    sys.argv = ["program.py"]
    sys.excepthook = show
    site.setquit()


def show(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """A traceback without this file's frames."""
    import traceback

    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != "<string>"]
    sys.stderr.writelines(report.format())


def run(request: io.BufferedReader) -> dict[str, object]:
    """The program's variables. One that will be tested is imported, so that its `__main__` block does not run."""
    with request:
        name, source = marshal.load(request)
    module = sys.modules["__main__"] = sys.modules[name] = type(sys)(name)
    exec(compile(source, "program.py", "exec"), vars(module))
    module.__name__ = "__main__"  # A test may have such a block too.
    return vars(module)


def main(request: io.BufferedReader, report: int) -> None:
    if os.getpid() == 1:
        reap()
    prepare(*marshal.load(request))
    os.write(report, b"+")
    # One expression, so that while the program runs, the receipt and the test are in no variable that it could read.
    os.write(report, (marshal.load(request), eval(compile(marshal.load(request), "test.py", "exec"), run(request)))[0])


if __name__ == "__main__":
    main(os.fdopen(int(sys.argv[1]), "rb"), int(sys.argv[2]))
