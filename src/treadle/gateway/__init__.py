"""The OpenAI API in front of any engine. `server` listens, `app` routes, `bodies` checks, and `completions` samples.

A request that carries an episode's key is recorded in that episode's session.
"""
