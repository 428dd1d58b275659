"""The commands of docs/launching.md, on two nodes in network namespaces. It needs `unshare`, `nsenter` and `ip`.

torchrun listens on every interface, so its runs on one node are in a namespace too.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from tests import tiny
from tests.conftest import ROOT
from tests.launch.test_on_ray import assert_same_run
from tests.launch.test_train import weights
from tests.test_snippets import blocks
from tests.two_nodes import HEAD, ISOLATED, OTHER

pytestmark = [pytest.mark.nodes, pytest.mark.timeout(1800)]

# As the page has them, with fewer devices and no GPUs.
SMALLER = {"=16": "=2", "* 8": "* 1", " --gpus-per-node=8": "", "FIRST_NODE": HEAD}
SMALL_RAY = "ray start --num-cpus=2 --object-store-memory=200000000"
REWARDS = """
import os, pathlib, subprocess

def size(completion):
    '''Runs the file `after-N`, once, in the step after that one.'''
    metrics = pathlib.Path("run/metrics.jsonl")
    script = pathlib.Path(f"after-{len(metrics.read_text().splitlines()) if metrics.exists() else 0}")
    try:
        script.rename(f"ran-{script}")
    except FileNotFoundError:
        return len(completion.encode())
    subprocess.run(["bash", f"ran-{script}"], check=True)
    return len(completion.encode())
"""
# Prints the id of the process whose command matches $1, on the node $2. It sees only these namespaces' processes.
FIND = """
find_on() { for pid in $(pgrep -f "$1"); do [ "$(nsenter -t $pid -u hostname)" = "$2" ] && echo $pid && return; done; }
"""
RANK, WORKER = "^[^ ]+ -u -m treadle train", "^[^ ]+ -Pu -m treadle.system.pool treadle.runtime"


def recipe(words, per_node=1):
    (block,) = (it for it in blocks("sh", "launching.md") if all(word in it for word in words.split()))
    for old, new in (SMALLER | {"=8": f"={per_node}", "ray start": SMALL_RAY}).items():
        block = block.replace(old, new)
    return block.strip()


def start_ray():
    first, others, _ = re.split(r"# On each of the others.\n|# On any of them.\n", recipe("get-auth-token"))
    return f"{first}on-other {others}"


@pytest.fixture
def on_two_nodes(config, tmp_path, monkeypatch):
    """Runs a script on the first node. The rewards and the data are where only that sees them."""
    monkeypatch.chdir(tmp_path)
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "rewards.py").write_text(REWARDS)
    data = tiny.write_rows(hidden / "train.jsonl", tiny.read_rows(tmp_path / "train.jsonl"))
    config |= {"rewards": [{"name": "hidden/rewards.py:size", "timeout": 600}]}
    config |= {"data": {"train": data, "eval": data}, "log": {"samples": "all"}}
    config |= {"optimizer": {"lr": 1e-3, "eps": 1e-5}, "checkpoint": {"every": 1}}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    (without := tmp_path / "without-ray").mkdir()
    (without / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")

    def run(script, ray=False, status=0):
        paths = [ROOT, *[without] * (not ray), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "SLURM_CONF": f"{tmp_path}/slurm.conf",
        }
        environment |= {"TREADLE_REHEARSE": "1", "HF_HUB_OFFLINE": "1"}
        command = [*ISOLATED, sys.executable, "-m", "tests.two_nodes", hidden, "bash", "-ec", script]
        with (tmp_path / "printed").open("w") as file:
            done = subprocess.run(command, env=environment, stdout=file, stderr=file)
        printed = (tmp_path / "printed").read_text()
        assert done.returncode == status and "external connectivity" not in printed, printed
        return printed

    return run


def assert_matches_one_process(name, *overrides):
    folder = Path(name).absolute()
    logs = (tiny.read_rows(folder / f"{log}.jsonl") for log in ("metrics", "eval"))
    theirs = treadle.train("config.yaml", [f"output_dir={folder}-embedded", *overrides])
    assert_same_run(treadle.Result(folder, folder / "model", *logs), theirs)


def events():
    return [line["event"] for line in tiny.read_rows(Path("run/events.jsonl"))]


def on_both(first, second=None):
    return f"on-other {second or first} &\n{first}\nwait $!\n"


def test_torchrun_on_one_node_matches_one_process(on_two_nodes):
    printed = on_two_nodes(recipe("--standalone", per_node=2))
    assert printed.count("step 1/3") == 1 and json.loads(Path("run/run.json").read_text())["runtime"] == "torchrun"
    assert_matches_one_process("run")


def test_torchrun_on_two_nodes_matches_one_process_and_killed_ranks_end_on_the_same_weights(on_two_nodes):
    on_two_nodes(on_both(recipe("--nnodes=2")))
    Path("run").rename("unbroken")
    assert_matches_one_process("unbroken")
    for step, (command, node) in enumerate([(WORKER, "second"), (RANK, "second"), (RANK, "first")]):
        saved = f"until [ -d run/checkpoints/step-{step:06} ]; do sleep 0.2; done;" if step else ""
        Path(f"after-{step}").write_text(f"{FIND} {saved} kill -KILL $(find_on '{command}' {node})")
    printed = on_two_nodes(on_both(recipe("--nnodes=2")))
    assert not list(Path().glob("after-*")) and f"rank 1, on {OTHER}, has gone" in printed
    assert events().count("restart") == 1 and "resume" in events()
    torch.testing.assert_close(weights("run/model"), weights("unbroken/model"), rtol=0, atol=0)


SCRIPT = """
import json, sys, treadle

for name, overrides in json.loads(sys.argv[1]).items():
    treadle.train("config.yaml", [f"output_dir={name}", *overrides])
print("Evaluated:", json.dumps(treadle.evaluate("config.yaml", ["rollout.devices=2"])))
"""


def test_a_script_runs_each_kind_of_role_and_layout_under_torchrun(on_two_nodes, model_of):
    two = ["train.devices=2", "rollout.devices=2"]
    runs = {
        "apart": (["algorithm=ppo"], ["colocate=[]"]),
        "megatron": (
            ["algorithm.name=gkd", f"teacher.model={model_of('qwen3')}", "teacher.top_k=8"],
            [
                *two,
                "train.backend=megatron",
                "train.tensor=2",
                "teacher.devices=2",
                "colocate=[[train, rollout, teacher]]",
            ],
        ),
    }
    Path("script.py").write_text(SCRIPT)
    Path("runs.json").write_text(json.dumps({name: ["steps=2", *what, *where] for name, (what, where) in runs.items()}))
    # The first node knows itself by a loopback address, as Debian's hosts file has it.
    command = 'torchrun --nnodes=2 --node-rank={} --master-addr={} script.py "$(cat runs.json)"'
    printed = on_two_nodes(on_both(command.format(0, "127.0.1.1"), command.format(1, HEAD)))
    for name, (what, _) in runs.items():
        assert_matches_one_process(name, "steps=2", *what)
    assert [json.loads(it) for it in re.findall("Evaluated: (.*)", printed)] == [treadle.evaluate("config.yaml")]


def test_a_torchrun_job_of_the_wrong_size_is_refused_once_and_fails_on_every_node(on_two_nodes):
    command = f"torchrun --nnodes=2 --master-addr={HEAD} --node-rank={{}} -m treadle train config.yaml train.devices=2"
    printed = on_two_nodes(f"on-other {command.format(1)} &\n{command.format(0)} || wait $!", status=1)
    assert printed.count("Error: There are too few processes") == 1 and not Path("run").exists()
    assert len(re.findall(r"exitcode +: 2", printed)) == 2


VARIABLES = """
import os, treadle

def seen(_):
    from huggingface_hub import constants, get_token
    return get_token(), constants.HF_HOME, os.environ["GLOO_SOCKET_IFNAME"]

with treadle.Cluster("auto") as cluster:
    print(sorted(cluster.reserve(2, nodes=2).start(object, backend=None).run(seen)))
"""


def test_rays_recipes_span_the_nodes_and_match_one_process(on_two_nodes):
    train = recipe("get-auth-token").splitlines()[-1]
    (manifest,) = blocks("yaml", "launching.md")
    kuberay = yaml.safe_load(manifest)["spec"]["entrypoint"].replace("/shared/", "").replace("=gpu", "=cpu")
    apart = "train.nodes=2 rollout.nodes=2 colocate=[]"
    script = f"{kuberay.replace('=16', '=4')}\n{train} {apart} output_dir=apart"
    on_two_nodes(start_ray() + script, ray=True)
    assert_matches_one_process("run")
    assert_matches_one_process("apart")
    assert '"shards": 2' in Path("run/run.json").read_text()  # Within a node, and replicated across.


def test_on_ray_variables_reach_the_workers_and_mistakes_are_named(on_two_nodes):
    Path("variables.py").write_text(VARIABLES)
    train = "treadle train config.yaml ray.address=auto train.devices=2 train.nodes=2"
    script = f"""
    ip link add spare type veth peer name spare-end
    HF_TOKEN=made-up HF_HOME=/tmp/elsewhere GLOO_SOCKET_IFNAME=spare python variables.py
    RAY_AUTH_TOKEN=wrong {train} || echo "A wrong token: $?"
    RAY_AUTH_MODE=disabled {train} || echo "No authentication: $?"
    {train} output_dir=hidden/run || echo "Another folder: $?"
    rm ~/.ray/auth_token
    {train} || echo "No token: $?"
    """
    printed = on_two_nodes(start_ray() + script, ray=True)
    assert str([("made-up", "/tmp/elsewhere", interface) for interface in ("cable", "spare")]) in printed
    assert f"spare, which the node {OTHER} lacks" in printed
    assert all(f"{it}: 2" in printed for it in ("A wrong token", "No authentication", "Another folder", "No token"))
    assert printed.count("needs its token") == 3 and f"The node {OTHER} does not see" in printed
    assert "step 1/" not in printed


@pytest.mark.skipif(os.getuid() or not shutil.which("slurmctld"), reason="needs root, slurmctld, slurmd and munge")
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("launcher", ["torchrun", "RAY_AUTH_TOKEN"], ids=["torchrun", "ray"])
def test_a_slurm_job_saves_at_its_signal_and_the_next_resumes(on_two_nodes, launcher, nodes):
    each = 2 // nodes
    script = recipe(f"#SBATCH {launcher}", each).replace("* 1", f"* {each}")
    Path("job.sh").write_text(f"{script} checkpoint.every=0\n")
    # What `--signal` does before the time limit. The reward then waits to be abandoned.
    Path("after-1").write_text(f"scancel --signal=TERM {'--batch' * ('B:TERM' in script)} $SLURM_JOB_ID; sleep 300")
    submit = f"sbatch --wait --nodes={nodes} --nodelist=first --output=job.log --open-mode=append job.sh"
    session = f"trap 'cat job.log' EXIT\nsh {ROOT}/tests/slurm.sh\n{submit}"
    on_two_nodes(f"{session} || true", ray=launcher != "torchrun")
    assert [it.name for it in Path("run/checkpoints").iterdir()] == ["step-000001"]
    on_two_nodes(session, ray=launcher != "torchrun")
    assert [event for event in events() if event != "reward_worker"] == ["preempted", "resume"]
    assert_matches_one_process("run")
