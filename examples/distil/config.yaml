# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, on the quickstart's questions. `make distil` runs it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
output_dir: runs/distil
steps: 30
data:
  train: runs/quickstart-data/train.jsonl
  eval: runs/quickstart-data/test.jsonl
algorithm: {name: gkd, beta: 0.5}
batch: {prompts: 8, samples: 2}
sampling: {max_tokens: 16}
optimizer: {lr: 3e-5, schedule: linear}
eval: {temperature: 1}
