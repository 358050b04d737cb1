"""The one way from audio to text: preprocessing, segmentation, retries and transcripts."""
