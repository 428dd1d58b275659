# GRPO on GSM8K, for one GPU of 40 GB or more. It has not been run on a GPU yet.
# The two files are train.jsonl and test.jsonl from https://github.com/openai/grade-school-math, as they are.
model: Qwen/Qwen3-0.6B
output_dir: runs/gsm8k
steps: 200
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  system: Reason step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 512
  template: {enable_thinking: false}
rewards:
  - {name: math, workers: 4}
batch: {prompts: 32, samples: 8}
sampling: {max_tokens: 512}
optimizer: {lr: 2e-6, warmup: 10}
eval: {every: 50}
