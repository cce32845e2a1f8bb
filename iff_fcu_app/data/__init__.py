"""From files to sites: a reader gives one table, which is dealt to sites and decoded into their caches."""
