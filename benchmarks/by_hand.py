"""The peer: an interpreter for each task, all started at once. by_hand.py local|worker COUNT JOB.py [ARGS]"""

import json
import os
import socket
import subprocess
import sys

SERVER = """
import json, os, sys, tensorflow as tf
tf.distribute.Server(json.loads(os.environ["TF_CONFIG"])["cluster"], "local", int(sys.argv[1])).join()
"""

job, count, *script = sys.argv[1:]
holders = [socket.create_server(("localhost", 0)) for _ in range(int(count))]
addresses = [f"localhost:{holder.getsockname()[1]}" for holder in holders]
for holder in holders:
    holder.close()


def start(arguments: list[str], index: int | None = None) -> subprocess.Popen[bytes]:
    task = {} if index is None else {"task": {"type": job, "index": index}}
    env = {
        "TF_CONFIG": json.dumps({"cluster": {job: addresses}, **task}),
        "LAUNCH_TARGET": f"grpc://{addresses[0]}",
    }
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | env)


servers = [start(["-c", SERVER, str(index)]) for index in range(len(addresses)) if job == "local"]
scripts = [start(script)] if servers else [start(script, index) for index in range(len(addresses))]
codes = [process.wait() for process in scripts]
for process in servers:
    process.kill()
    process.wait()
sys.exit(any(codes))
