"""How a Strategy reaches the sites: node discovery, retries, the quorum and the sites' consent."""
