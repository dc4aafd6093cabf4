"""A real Slurm of one node, on loopback, which lives in a temporary folder."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.processes import ENV, free_port, wait_until

SETTINGS = """
ClusterName=omni
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# Or a kill outlasts its message, which is sent again and hits the requeued job.
KillWait=8
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=10 Gres=gpu:2
PartitionName=all Nodes={host} Default=YES State=UP
"""


@pytest.fixture(scope='session')
def slurm():
    """The environment in which Slurm's commands find it."""
    path = f'{ENV["PATH"]}:/usr/sbin'
    if not all(shutil.which(name, path=path) for name in ('munged', 'slurmd')):
        pytest.fail('This needs Slurm and MUNGE: apt install slurm-wlm munge.')
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = dict(ENV, PATH=path, SLURM_CONF=f'{folder}/slurm.conf')
        facts = dict(host=socket.gethostname().split('.')[0], user=getpass.getuser())
        text = SETTINGS.format(folder=folder, ports=[free_port(), free_port()], **facts)
        Path(env['SLURM_CONF']).write_text(text)
        # Slurm hands out these files as GPUs, and names them in CUDA_VISIBLE_DEVICES.
        for number, device in enumerate(['/dev/null', '/dev/zero']):
            (folder / f'gpu{number}').symlink_to(device)
        (folder / 'gres.conf').write_text(f'Name=gpu File={folder}/gpu[0-1]\n')
        (key := folder / 'munge.key').write_bytes(os.urandom(64))
        key.chmod(0o600)

        def start(*command):
            stack.callback((daemon := subprocess.Popen(command, env=env)).wait)
            stack.callback(daemon.terminate)

        files = [
            f'--{name}-file={folder}/munge.{name}' for name in ('key', 'pid', 'seed')
        ]
        start('munged', '-F', '--force', f'--socket={folder}/munge.socket', *files)
        wait_until((folder / 'munge.socket').exists)
        start('slurmctld', '-D')
        start('slurmd', '-D')
        ask = dict(args=['sinfo', '-h', '-o', '%T'], env=env, capture_output=True)
        wait_until(lambda: subprocess.run(**ask).stdout.strip() == b'idle')
        stack.callback(subprocess.run, ['scancel', '--user', facts['user']], env=env)
        yield env
