# CISPO: the ratio is a capped weight, so every token keeps its gradient.
# It has not been run on a GPU yet. See ../gsm8k.yaml for the data.
model: Qwen/Qwen3-0.6B
output_dir: runs/cispo
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  template: {enable_thinking: false}
rewards: [math]
sampling: {max_tokens: 512}
batch: {prompts: 32, samples: 8, updates: 4}
algorithm:
  loss: cispo
  cap: 5
