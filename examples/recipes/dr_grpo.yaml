# Dr. GRPO: neither a group's spread nor a completion's length scales the loss.
# It has not been run on a GPU yet. See ../gsm8k.yaml for the data.
model: Qwen/Qwen3-0.6B
output_dir: runs/dr_grpo
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  template: {enable_thinking: false}
rewards: [math]
sampling: {max_tokens: 512}
batch: {prompts: 32, samples: 8, updates: 1}
algorithm:
  advantage: dr_grpo
  average: constant
