"""A consortium's own machines: the starter kit, the server, a site, and the connection to them."""
