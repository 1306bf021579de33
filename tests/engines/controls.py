"""A plugin of vLLM's that lets a test pause a server and put it to sleep, as its user might.

vLLM has routes for that only in development mode. They are added alone, so that the tests' servers
have no development mode, no /collective_rpc and no /server_info.
"""


def _attach(app):
    from vllm.entrypoints.serve.dev.sleep import api_router as sleeping

    try:
        from vllm.entrypoints.rl.online import api_router as pausing
    except ImportError:  # Before 0.33.
        from vllm.entrypoints.serve.dev.rlhf import api_router as pausing

    app.include_router(sleeping.router)
    app.include_router(pausing.router)

    @app.get("/lora_ids")
    async def lora_ids():
        """What verl's server asks its engine before each request."""
        return sorted(await app.state.engine_client.list_loras())


def register():
    from vllm.entrypoints import serve

    register_routers = serve.register_vllm_serve_api_routers

    def register_with_controls(app):
        register_routers(app)
        _attach(app)

    serve.register_vllm_serve_api_routers = register_with_controls
