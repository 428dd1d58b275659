# Rewards code by running unit tests. Read the warning in unit_tests.py first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/code
steps: 10
data: {train: examples/code/tasks.jsonl}
rewards: [{name: "examples/code/unit_tests.py:passes", workers: 4}]
batch: {prompts: 4, samples: 8}
sampling: {max_tokens: 96}
optimizer: {lr: 1e-5}
