"""Sets up and runs a consortium's own machines: the starter kit, the server, a site and the connection."""
