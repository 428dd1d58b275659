# `make frozen-lake` runs this with each kind of credit, and compares them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/frozen-lake
steps: 20
data:
  train: examples/frozen_lake/lake.jsonl
  system: "Cross the frozen lake. Reply with one safe move."
environment:
  name: gymnasium
  args: {id: examples/frozen_lake/lake.py:Lake, actions: [left, down, right, up], invalid_reward: -0.1}
episode: {turns: 8, history: false, workers: 1}
algorithm: {credit: turn, gamma: 0.5}
batch: {prompts: 1, samples: 32}
sampling: {max_tokens: 1}
optimizer: {lr: 5e-6}
checkpoint: {keep: 0}
