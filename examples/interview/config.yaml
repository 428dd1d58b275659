# Three turns an episode, against the environment in interview.py. `make interview` writes the rows and runs this.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/interview
steps: 20
data:
  train: runs/interview-data/train.jsonl
  eval: runs/interview-data/test.jsonl
environment: examples/interview/interview.py:Interview
batch: {prompts: 4, samples: 8}
sampling: {max_tokens: 8}
optimizer: {lr: 2e-5}
