//! Weighs what disks or cores carry: the number of partitions, their bytes and their rate, each as a
//! share of the whole.

/// Less than these in all is too little to tell places apart by.
const BYTES_MIN: f64 = (16 << 20) as f64;
const RATE_MIN: f64 = 100_000.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub bytes: f64,
    /// Bytes a second.
    pub rate: f64,
}

#[derive(Clone, Copy, Default)]
struct Pan {
    count: f64,
    load: Load,
    /// Against the mean. A larger disk feels the same bytes less.
    size: f64,
}

#[derive(Clone, Default)]
pub struct Scale {
    pans: Vec<Pan>,
    total: Pan,
}

impl Scale {
    /// With each place's capacity, or zero where that is not known.
    pub fn new(capacities: &[u64]) -> Scale {
        let known = capacities.iter().filter(|&&capacity| capacity > 0);
        let mean = known.clone().map(|&capacity| capacity as f64).sum::<f64>()
            / known.count().max(1) as f64;
        let pan = |&capacity: &u64| Pan {
            size: if capacity > 0 { capacity as f64 / mean } else { 1.0 },
            ..Pan::default()
        };
        Scale { pans: capacities.iter().map(pan).collect(), total: Pan::default() }
    }

    pub fn add(&mut self, place: usize, load: Load) {
        self.change(place, load, 1.0);
    }

    pub fn remove(&mut self, place: usize, load: Load) {
        self.change(place, load, -1.0);
    }

    fn change(&mut self, place: usize, load: Load, sign: f64) {
        for pan in [&mut self.pans[place], &mut self.total] {
            pan.count += sign;
            pan.load = Load {
                bytes: pan.load.bytes + sign * load.bytes,
                rate: pan.load.rate + sign * load.rate,
            };
        }
    }

    /// What a new partition is expected to be like.
    pub fn mean(&self) -> Load {
        let count = self.total.count.max(1.0);
        Load { bytes: self.total.load.bytes / count, rate: self.total.load.rate / count }
    }

    fn share(&self, place: usize, count: f64, load: Load) -> f64 {
        count / self.total.count.max(1.0)
            + load.bytes / self.pans[place].size / self.total.load.bytes.max(BYTES_MIN)
            + load.rate / self.total.load.rate.max(RATE_MIN)
    }

    pub fn weight(&self, place: usize) -> f64 {
        self.share(place, self.pans[place].count, self.pans[place].load)
    }

    pub fn lightest(&self, places: impl Iterator<Item = usize>) -> Option<usize> {
        places.min_by(|&a, &b| self.weight(a).total_cmp(&self.weight(b)))
    }

    /// Moves items, each a place and a load, for as long as that evens the places out. The heaviest
    /// go first, so that few need to. Returns each item that moves, and to where.
    pub fn balance(
        &mut self,
        items: &[(usize, Load)],
        mut may_go: impl FnMut(usize, &[(usize, usize)]) -> Vec<usize>,
    ) -> Vec<(usize, usize)> {
        let mut order = Vec::from_iter(0..items.len());
        let heft = |scale: &Scale, item: usize| scale.share(items[item].0, 1.0, items[item].1);
        order.sort_by(|&a, &b| heft(self, b).total_cmp(&heft(self, a)));
        let mut moves = Vec::new();
        for item in order {
            let (from, load) = items[item];
            let Some(to) = self.lightest(may_go(item, &moves).into_iter().filter(|&to| to != from))
            else {
                continue;
            };
            // A move that only swaps which is the heavier is not worth its cost.
            if self.weight(to) + 1.25 * self.share(to, 1.0, load) < self.weight(from) {
                self.remove(from, load);
                self.add(to, load);
                moves.push((item, to));
            }
        }
        moves
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_and_rate_count_as_well_as_the_number() {
        for heavy in [Load { bytes: 1e9, rate: 0.0 }, Load { bytes: 0.0, rate: 1e7 }] {
            let mut scale = Scale::new(&[0, 0]);
            scale.add(0, heavy);
            (0..3).for_each(|_| scale.add(1, Load::default()));
            assert_eq!(scale.lightest(0..2), Some(1));
        }
    }

    #[test]
    fn balancing_evens_places_out_and_then_moves_nothing() {
        let (mut scale, mut items) =
            (Scale::new(&[0; 4]), vec![(0, Load { bytes: 1e8, rate: 1e6 }); 16]);
        items.iter().for_each(|&(place, load)| scale.add(place, load));
        for (item, to) in scale.balance(&items, |_, _| vec![0, 1, 2, 3]) {
            items[item].0 = to;
        }
        assert_eq!(
            [0, 1, 2, 3].map(|place| items.iter().filter(|item| item.0 == place).count()),
            [4; 4]
        );
        assert!(scale.balance(&items, |_, _| vec![0, 1, 2, 3]).is_empty());
    }
}
