"""Publishing to the Hugging Face Hub, so that readers see the old dataset or the new one."""
