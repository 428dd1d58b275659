"""Every id that ends a turn reaches the engine, wherever it was declared and whoever asks for the sample."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import GenerationConfig

import treadle
from tests import tiny
from treadle.engines.sample import Sample

IN_CONFIG, IN_DEFAULTS, OWN = 105, [106, 107], 108


def ask(url):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60, http_client=http) as client:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("through", ["rollout", "gateway"])
def test_the_models_stop_ids_and_the_users_are_joined(config, tmp_path, monkeypatch, through):
    model = tiny.save_model(tmp_path / "model", "llama", eos_token_id=IN_CONFIG)
    GenerationConfig(eos_token_id=IN_DEFAULTS).save_pretrained(model)
    seen, add = set(), Sample.add
    monkeypatch.setattr(Sample, "add", lambda self, *rest: seen.add(self.request.stop_ids) or add(self, *rest))
    options = [f"model={model}", f"sampling.stop_ids=[{OWN}]", "steps=1"]
    if through == "rollout":
        treadle.train(config, options)
    else:
        with ThreadPoolExecutor() as threads, treadle.Run(config, [*options, "gateway.port=0"]) as run:
            for _ in run.steps():
                run._training.roles.background.wait(threads.submit(ask, run.base_url))  # The model runs on this thread.
                break
    assert seen == {frozenset({tiny.EOS, IN_CONFIG, *IN_DEFAULTS, OWN})}
