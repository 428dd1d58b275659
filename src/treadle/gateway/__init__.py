"""OpenAI's and Anthropic's APIs in front of any engine.

`app` serves. Each `*_api` turns its bodies into the one `request`, which `completions` samples, and shapes the result.
A request that carries an episode's key is recorded in that episode's session.
"""
