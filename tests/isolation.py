"""Running many cases in a worker process, so that a crash or a hang fails only its own case."""

import multiprocessing
import signal
import traceback

CPU_SECONDS = 60


def _work(function, cases, prepare, results):
    prepare()
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            results.send(function(case))
        except Exception:
            results.send(traceback.format_exc())


def outcomes(function, cases, prepare=lambda: None):
    """Each case with what `function` says of it. A new worker follows one that has ended."""
    context = multiprocessing.get_context("fork")
    while cases:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(function, cases, prepare, theirs), daemon=True)
        worker.start()
        theirs.close()
        while cases:
            case, cases = cases[0], cases[1:]
            try:
                yield case, ours.recv()
            except EOFError:
                worker.join()
                yield case, f"the process ended with code {worker.exitcode}"
                break
        worker.join()
