"""A real SLURM of two nodes. As root each is a host of its own; otherwise both are this one, on loopback."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, free_port, lacks, run, tool, wait_until

SCRIPT = ROOT / "slurm/local-cluster.sh"


class Cluster:
    def __init__(self, folder):
        self.folder, self.has_hosts = folder, os.geteuid() == 0
        interface = "eth0" if self.has_hosts else "lo"
        self.python = Path(folder, "python")  # SLURM would show the tasks any real card
        self.python.write_text(f'#!/bin/sh\nCUDA_VISIBLE_DEVICES= exec {sys.executable} "$@"\n')
        self.python.chmod(0o755)
        self.env = {
            "SLURM_LOCAL_PORT": str(10_000 + free_port() % 9_000),
            "SLURM_LOCAL_HOSTS": str(int(self.has_hosts)),
        }
        self.env |= {"KGDIST_PYTHON": str(self.python), "KGDIST_HOME": str(ROOT)}
        self.env |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": interface}

    def control(self, verb, *arguments, env=(), **options):
        command = "env", "--unset=OMP_NUM_THREADS", SCRIPT, verb, self.folder, *arguments
        return run(*command, env=self.env | dict(env), **options)

    def __call__(self, *command, **options):
        return self.control("run", *command, **options).stdout.strip()

    def submit(self, folder, script, flags, *arguments, **options):
        return self("sbatch", "--parsable", *flags, ROOT / "slurm" / script, *arguments, cwd=folder, **options)

    def outcome(self, job):
        wait_until(lambda: not self("squeue", "-h"), 300, pause=0.5)
        return dict(field.partition("=")[::2] for field in self("scontrol", "show", "job", job).split())


@pytest.fixture(scope="session")
def slurm():
    if not all(
        shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd", "munged")
    ):
        lacks("SLURM (slurmctld slurmd slurm-client munge)")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        cluster = Cluster(folder)
        cluster.control("up")
        try:
            yield cluster
        finally:
            cluster.control("down")


@pytest.fixture
def hosts(slurm):
    return slurm if slurm.has_hosts else lacks("root, to give each node a network namespace")


@pytest.fixture
def open_mpi(slurm):
    """The variables under which mpi4py loads Open MPI, in place of the MPICH that the tests install."""
    library, interface = tool("mpiexec").parent.parent / "lib/libmpi.so.40", slurm.env["FI_TCP_IFACE"]
    env = {"MPI4PY_LIBMPI": str(library), "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": interface}
    return env | {"PMIX_MCA_psec": "native", "PMIX_MCA_gds": "hash"}
