"""Kills a training job at random moments, and resumes it each time at a random worker count.

In bitwise mode the final weights must equal those of an uninterrupted run, bit for bit:

python benchmarks/soak.py --kills 100
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import dpt
from dpt.files import UNFINISHED

JOB = Path(__file__).with_name("systems") / "soak_job.py"
WAYS = ("shm", "mpi", "cpu_num")
STEPS_PER_KILL = 10
STEPS_PER_SAVE = 3


def start(folder, steps, workers, way, *flags):
    program = [str(JOB), str(folder), str(steps), str(STEPS_PER_SAVE), *flags]
    variables = {**os.environ, "DPT_BITWISE_SHARDS": "4"}
    if way == "cpu_num":
        variables["CPU_NUM"] = str(workers)
    else:
        program = ["-m", "launch", "-n", str(workers), "--backend", way, *program]
    command = [sys.executable, *program]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


def require_resumed(first_step, killed_at):
    """A job that started afresh each time would end with the right weights too."""
    if first_step <= killed_at - STEPS_PER_SAVE:
        sys.exit(f"The job was killed after step {killed_at}, but resumed with step {first_step}.")


def final_state(folder, steps, killed_at, workers, way):
    with start(folder, steps, workers, way) as job:
        output, _ = job.communicate()
    if job.returncode:
        sys.exit(f"The job failed with status {job.returncode}.")
    require_resumed(int(output.split()[0]), killed_at)
    state = dpt.load(folder / "final.safetensors", return_numpy=True)
    return {name: array.tobytes() for name, array in state.items()}


def drafts(folder):
    return set(folder.glob(f"{UNFINISHED}*"))


def kill_once(folder, steps, killed_at, workers, way, chance):
    """The last step that the job announced, and whether it died with a checkpoint half written."""
    patience, delay = chance.randint(1, STEPS_PER_KILL), chance.uniform(0, 0.005)
    aims_at_save = chance.random() < 0.5
    with start(folder, steps, workers, way, "--linger") as job:
        try:
            for _ in range(patience):
                if not (line := job.stdout.readline()):
                    sys.exit(f"The job ended by itself, with status {job.wait()}.")
                step, writer = map(int, line.split())
                require_resumed(step, killed_at)
                if step == steps:
                    break
            processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(True)]
            earlier = drafts(folder)
            deadline = time.monotonic() + 1
            while aims_at_save and drafts(folder) <= earlier and time.monotonic() < deadline:
                pass
            time.sleep(delay / 5 if aims_at_save else delay)
            for process in sorted(processes, key=lambda x: x.pid != writer):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        finally:
            job.kill()
        announced = [x.split()[0] for x in job.stdout if x[:1].isdigit()]
    return int(announced[-1]) if announced else step, bool(drafts(folder) - earlier)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="default: all")
    options = parser.parse_args()
    chance, steps = random.Random(options.seed), (options.kills + 1) * STEPS_PER_KILL
    step = in_saves = in_training = 0
    with tempfile.TemporaryDirectory() as scratch:
        expected = final_state(Path(scratch, "straight"), steps, 0, 1, "cpu_num")
        folder = Path(scratch, "killed")
        for kill in range(1, options.kills + 1):
            workers, way = chance.randint(1, 4), chance.choice(options.ways)
            step, hit_save = kill_once(folder, steps, step, workers, way, chance)
            in_saves += hit_save
            in_training += step < steps
            moment = " during a save" if hit_save else ""
            print(f"kill {kill}: {workers} on {way}, after step {step}{moment}", flush=True)
        found = final_state(folder, steps, step, chance.randint(1, 4), chance.choice(options.ways))
    print(f"{in_training} kills within {steps} steps, {in_saves} of them during a save")
    if different := [name for name in expected if found[name] != expected[name]]:
        sys.exit(f"These differ from the uninterrupted run: {different}")
    print(f"All {len(expected)} arrays equal the uninterrupted run's, bit for bit")


if __name__ == "__main__":
    main()
