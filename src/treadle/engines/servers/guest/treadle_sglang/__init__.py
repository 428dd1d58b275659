"""SGLang's external multimodal processors. It looks for them in the modules of a package."""
