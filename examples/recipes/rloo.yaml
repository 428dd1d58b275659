# RLOO: REINFORCE, with the mean of a group's other samples as the baseline.
# It has not been run on a GPU yet. See ../gsm8k.yaml for the data.
model: Qwen/Qwen3-0.6B
output_dir: runs/rloo
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  template: {enable_thinking: false}
rewards: [math]
sampling: {max_tokens: 512}
batch: {prompts: 32, samples: 4, updates: 1}
algorithm:
  advantage: rloo
  average: constant
