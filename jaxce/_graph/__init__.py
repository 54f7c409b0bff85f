"""The graph ops: tables of messages and reducers over one chunked sweep."""
