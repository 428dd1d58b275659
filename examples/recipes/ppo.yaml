# PPO on the quickstart's task, after `make quickstart` has written the data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/ppo
algorithm: ppo
steps: 20
data:
  train: runs/quickstart-data/train.jsonl
  eval: runs/quickstart-data/test.jsonl
  system: Answer in one word.
rewards: [f1]
batch: {prompts: 16, samples: 2}
sampling: {max_tokens: 8}
optimizer: {lr: 1e-5}
critic: {optimizer: {lr: 2e-5}}
