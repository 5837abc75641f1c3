"""The live guard: sessions, decorated tools, approvals and model clients."""
