# yaml-language-server: $schema=treadle.schema.json
# Teaches a small model to answer in one word. In this folder:
#   treadle data train.jsonl      how the prompts are read
#   treadle plan config.yaml      what the run needs
#   treadle train config.yaml     train, or resume
#   treadle report runs/starter   what it learned
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/starter
steps: 20
data:
  train: train.jsonl
  eval: test.jsonl
  system: Answer in one word.
rewards:
  - f1
  - {name: rewards.py:one_word, weight: 0}  # With no weight, it is only measured.
batch: {prompts: 4, samples: 8}
sampling: {max_tokens: 8}
optimizer: {lr: 2e-5}
