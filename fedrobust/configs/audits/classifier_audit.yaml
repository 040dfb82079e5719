# The defaults of `fedrobust audit classifier`. Your own file needs only the keys that it changes.
images: 10000
shifts:
  images: 200
adversarial:
  images: 50
  norms: [linf, l2]
  linf: [1/255, 2/255, 4/255, 8/255]
  l2: [0.125, 0.25, 0.5]
  attacks: [autoattack, bpda, transfer]
  steps: 100
  restarts: 1
  queries: 2000
explanations:
  images: 20
  methods: [grad_cam, integrated_gradients]
  names: [gaussian_noise, gaussian_blur, brightness]
  severities: [1, 5]
