"""Discovery, planning and uploading."""
