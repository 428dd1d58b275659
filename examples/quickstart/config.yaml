# Teaches a small model to answer in one word. `make quickstart` writes the data and runs this.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart
steps: 20
data:
  train: runs/quickstart-data/train.jsonl
  eval: runs/quickstart-data/test.jsonl
  system: Answer in one word.
rewards: [f1]
batch: {prompts: 4, samples: 8}
sampling: {max_tokens: 8}
optimizer: {lr: 2e-5}
