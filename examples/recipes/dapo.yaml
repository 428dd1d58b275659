# DAPO: a higher upper clip, no flat groups, and a soft penalty for length.
# It has not been run on a GPU yet. See ../gsm8k.yaml for the data.
model: Qwen/Qwen3-0.6B
output_dir: runs/dapo
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  template: {enable_thinking: false}
rewards: [math]
sampling: {max_tokens: 512}
batch: {prompts: 32, samples: 16, updates: 4}
algorithm:
  clip_high: 0.28
  dual_clip: 10
  dynamic_sampling: true
  overlong_buffer: 100
