"""Skips the tests that need a sandbox where none can run."""

import shutil
import subprocess

import pytest


def _can_run():
    """Asked of bubblewrap itself, so that a fault of ours skips nothing."""
    command = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--ro-bind", "/", "/", "true"]
    return bool(shutil.which("bwrap")) and not subprocess.run(command, capture_output=True).returncode


needs_sandbox = pytest.mark.skipif(not _can_run(), reason="needs bubblewrap 0.8 or later, and user namespaces")
