"""Stands in for llama-bench, for what the real one cannot be made to do on demand: given speeds, and failures.

SCRIPT is a JSON object. Its key "KIND UBATCH", such as "ours 128" or "stock gen", gives a speed or a way to fail.
A longer key, such as "ours 128 -p 512 -d 64 -ncmoe 0", gives it for those values alone.
Every run is recorded in the file `calls`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

flags = dict(zip(sys.argv, sys.argv[1:], strict=False))
ubatch, threshold = int(flags["-ub"]), int(os.environ.get("GGML_SSD_MIN_TOKENS", 64))
kind = "stock" if "GGML_BACKEND_PATH" not in os.environ else "ours" if threshold == 64 else "lowered"
name = {"0": f"{kind} gen", "1": "trial"}.get(flags["-p"], f"{kind} {ubatch}")
with open("calls", "a") as calls:
    print(json.dumps({"name": name, "flags": sys.argv[1:], "pid": os.getpid()}), file=calls)

script = json.loads(os.environ.get("SCRIPT", "{}"))
setting = " ".join(f"{flag} {flags.get(flag, 0)}" for flag in ("-p", "-d", "-ncmoe"))
speed = script.get(f"{name} {setting}", script.get(name, 1000))
if speed == "no memory":
    sys.exit("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory")
elif speed == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
elif speed in ("SIGINT", "SIGTERM", "SIGHUP"):
    os.kill(os.getppid(), signal.Signals[speed])
    time.sleep(60)
elif isinstance(speed, str):
    sys.exit(speed)

if kind != "stock":
    taken = int(ubatch > threshold and flags["-p"] != "0")
    counters = {
        "taken": {"scan": 2 * taken, "mixer": taken * min(2, ubatch // 128)},
        "declined": {"scan": {} if taken else {"too short": 1}},
        "paths": {"scan": {"fused": 2} if taken else {}},
        "scratch_bytes": 10_000 * ubatch * taken,
    }
    Path(os.environ["GGML_SSD_STATS"]).write_text(json.dumps(counters))
test = {
    "build_commit": "abc1234",
    "cpu_info": "A CPU",
    "gpu_info": script.get("gpu", "A GPU"),
    "backends": "CUDA",
    "model_type": "mamba2",
    "model_size": 2**30,
    "model_n_params": 10**9,
    "n_threads": 4,
    "samples_ts": [speed + offset for offset in (0, -2, 2)][: int(flags["-r"])],
}
print(json.dumps([test], indent=2))
