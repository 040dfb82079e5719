# The defaults of `fedrobust audit detector`. Your own file needs only the keys that it changes.
images: 200
shifts:
  images: 24
adversarial:
  images: 8
  norms: [linf, l2]
  linf: [1/255, 2/255, 4/255, 8/255]
  l2: [0.25, 0.5, 1, 2, 4]
  attacks: [apgd, bpda, square, transfer]
  steps: 20
  restarts: 1
  queries: 50
explanations:
  images: 4
  methods: [anomaly_map, grad_cam, integrated_gradients]
  names: [gaussian_blur, brightness]
  severities: [1]
