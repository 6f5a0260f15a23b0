"""From a trained network to detections: backends, NMS, tiles, test-time augmentation, video and tracking."""
