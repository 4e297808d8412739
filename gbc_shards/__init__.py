"""GBC data in every form: graphs, native shards, rows and exports."""
