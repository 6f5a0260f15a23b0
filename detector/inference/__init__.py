"""From a trained network to detections: NMS, pictures and video, slicing and export."""
