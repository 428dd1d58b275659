# Rewards code by the share of its row's tests that pass. The sandbox needs `apt-get install bubblewrap`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/code
steps: 10
data: {train: examples/code/tasks.jsonl}
rewards: [{name: code, workers: 4}]
batch: {prompts: 4, samples: 8}
sampling: {max_tokens: 96}
optimizer: {lr: 1e-5}
