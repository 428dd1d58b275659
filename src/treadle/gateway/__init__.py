"""The OpenAI API in front of any engine. `app` serves, `bodies` validates, `completions` samples, `responses` formats.

A request that carries an episode's key is recorded in that episode's session.
"""
