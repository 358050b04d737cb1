"""A recipe's job as a fork of a server process, which spares it a 15 s import of ESPnet.

The test's own process cannot be forked, since autograd may have started its threads there.
"""

import logging
import multiprocessing
import os
import sys
from importlib import import_module

import torch

# A forked process can use neither CUDA nor, on macOS, many of the system's libraries.
CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()


class ForkedJob:
    """Replaces `subprocess.Popen` for `python -m MODULE ARGUMENTS`, if the module has a `main`."""

    def __init__(self, command, cwd, env, stdout, **_):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["espnet2.bin.asr_train", command[2]])
        self.process = context.Process(target=run_main, args=(command[2:], cwd, env, stdout.name))
        self.process.start()

    def wait(self):
        self.process.join()
        return self.process.exitcode

    def terminate(self):
        self.process.terminate()


def run_main(argv, working_directory, environment, log_path):
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.chdir(working_directory)
    os.environ.update(environment)
    for descriptor in 1, 2:
        os.dup2(log_descriptor, descriptor)
    sys.argv = argv
    logging.root.handlers.clear()  # or a preloaded handler would make `basicConfig` do nothing
    multiprocessing.set_start_method(None, force=True)  # data loaders get the usual default
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    import_module(argv[0]).main()
