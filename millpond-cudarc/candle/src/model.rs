//! A decoder with seeded random weights, and a cache of keys and values that grows with each token.
//! Its one use of millpond is to name that cache.

use candle_core::{D, Device, Result, Tensor};

const VOCABULARY: usize = 4096;
const POSITIONS: usize = 512;
const LAYERS: usize = 6;
const WIDTH: usize = 512;
const HEADS: usize = 8;
const HEAD_WIDTH: usize = WIDTH / HEADS;

struct Layer {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    up: Tensor,
    down: Tensor,
}

/// A layer's keys and values so far, by head, position and feature.
type Cache = Option<(Tensor, Tensor)>;

pub struct Model {
    tokens: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    head: Tensor,
}

impl Model {
    pub fn new(device: &Device) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut matrix = |rows: usize, columns: usize| {
            let scale = (12.0 / rows as f32).sqrt();
            let values = (0..rows * columns).map(|_| (random.f32() - 0.5) * scale).collect();
            Tensor::from_vec(values, (rows, columns), device)
        };
        let layer = |_| {
            Ok(Layer {
                query: matrix(WIDTH, WIDTH)?,
                key: matrix(WIDTH, WIDTH)?,
                value: matrix(WIDTH, WIDTH)?,
                output: matrix(WIDTH, WIDTH)?,
                up: matrix(WIDTH, 4 * WIDTH)?,
                down: matrix(4 * WIDTH, WIDTH)?,
            })
        };
        Ok(Self {
            layers: (0..LAYERS).map(layer).collect::<Result<_>>()?,
            tokens: matrix(VOCABULARY, WIDTH)?,
            positions: matrix(POSITIONS, WIDTH)?,
            head: matrix(WIDTH, VOCABULARY)?,
        })
    }

    /// Decodes `count` tokens greedily, and returns an FNV-1a hash over every logit's bits.
    pub fn generate(&self, prompt: &[u32], count: usize) -> Result<u64> {
        let (mut caches, mut input, mut seen) = (vec![None; LAYERS], prompt.to_vec(), 0);
        let mut hash = 0xcbf2_9ce4_8422_2325_u64;
        for _ in 0..count {
            let logits = self.next_logits(&input, seen, &mut caches)?;
            for logit in logits.to_vec1::<f32>()? {
                hash = (hash ^ u64::from(logit.to_bits())).wrapping_mul(0x100_0000_01b3);
            }
            seen += input.len();
            input = vec![logits.argmax(0)?.to_scalar()?];
        }
        Ok(hash)
    }

    /// `input` follows `seen` tokens that are in the caches.
    fn next_logits(&self, input: &[u32], seen: usize, caches: &mut [Cache]) -> Result<Tensor> {
        let (len, device) = (input.len(), self.tokens.device());
        let embedded = self.tokens.index_select(&Tensor::new(input, device)?, 0)?;
        let mut state = (embedded + self.positions.narrow(0, seen, len)?)?;
        let hides_future =
            |at| if at % (seen + len) > seen + at / (seen + len) { f32::MIN } else { 0.0 };
        let mask = (0..len * (seen + len)).map(hides_future).collect();
        let mask = Tensor::from_vec(mask, (len, seen + len), device)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            state = (layer.attend(&normalised(&state)?, &mask, cache)? + state)?;
            state = (normalised(&state)?.matmul(&layer.up)?.gelu()?.matmul(&layer.down)? + state)?;
        }
        normalised(&state.narrow(0, len - 1, 1)?)?.matmul(&self.head)?.squeeze(0)
    }
}

impl Layer {
    fn attend(&self, state: &Tensor, mask: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let len = state.dim(0)?;
        let by_head = |weights| {
            state.matmul(weights)?.reshape((len, HEADS, HEAD_WIDTH))?.transpose(0, 1)?.contiguous()
        };
        let (keys, values) = millpond_cudarc::with_holder("kv cache", || -> Result<_> {
            let (key, value) = (by_head(&self.key)?, by_head(&self.value)?);
            let Some((keys, values)) = cache.take() else { return Ok((key, value)) };
            Ok((Tensor::cat(&[keys, key], 1)?, Tensor::cat(&[values, value], 1)?))
        })?;
        let scores = (by_head(&self.query)?.matmul(&keys.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
        let mixed = softmax(&scores.broadcast_add(mask)?)?.matmul(&values)?;
        *cache = Some((keys, values));
        mixed.transpose(0, 1)?.reshape((len, WIDTH))?.matmul(&self.output)
    }
}

fn normalised(rows: &Tensor) -> Result<Tensor> {
    rows.broadcast_div(&(rows.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}

fn softmax(rows: &Tensor) -> Result<Tensor> {
    let powers = rows.broadcast_sub(&rows.max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On the CPU, so that the model's shapes and its cache are checked with no GPU.
    #[test]
    fn the_cache_gives_the_logits_of_a_whole_pass() -> Result<()> {
        let (model, mut caches) = (Model::new(&Device::Cpu)?, vec![None; LAYERS]);
        let whole = model.next_logits(&[5, 6, 7], 0, &mut caches.clone())?;
        model.next_logits(&[5, 6], 0, &mut caches)?;
        let stepped = model.next_logits(&[7], 2, &mut caches)?;
        assert!((whole - stepped)?.abs()?.max(0)?.to_scalar::<f32>()? < 1e-3);
        assert_ne!(model.generate(&[5, 6], 2)?, model.generate(&[5, 7], 2)?);
        Ok(())
    }
}
