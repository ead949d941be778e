//! A count, mean and variance that can be added to and merged without losing precision.
//!
//! The update is Welford's, and the merge that of Chan, Golub and LeVeque.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moments {
    pub count: f64,
    pub mean: f64,
    /// The sum of squared distances from the mean.
    pub squares: f64,
}

impl Moments {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut moments = Self::default();
        values.into_iter().for_each(|value| moments.add(value));
        moments
    }

    pub fn add(&mut self, value: f64) {
        self.merge(Self { count: 1.0, mean: value, squares: 0.0 });
    }

    pub fn merge(&mut self, other: Self) {
        if self.count == 0.0 {
            *self = other;
        } else if other.count > 0.0 {
            let (count, distance) = (self.count + other.count, other.mean - self.mean);
            self.squares += other.squares + distance * distance * (self.count * other.count / count);
            self.mean += distance * (other.count / count);
            self.count = count;
        }
    }

    /// The sample variance. It needs two values.
    pub fn variance(&self) -> Option<f64> {
        (self.count >= 2.0).then(|| self.squares / (self.count - 1.0))
    }

    /// The square of the mean's standard error.
    pub(crate) fn variance_of_mean(&self) -> Option<f64> {
        Some(self.variance()? / self.count)
    }
}

/// The moments of some values, and of the logarithms of those that are positive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Series {
    pub values: Moments,
    pub logarithms: Moments,
}

impl Series {
    pub const WORDS: usize = 6;

    pub fn of(values: &[f64]) -> Self {
        let mut series = Self::default();
        series.extend(values);
        series
    }

    /// NaN and the infinities are no measurements, and are skipped.
    pub fn extend(&mut self, values: &[f64]) {
        for value in values.iter().filter(|value| value.is_finite()) {
            self.values.add(*value);
            if *value > 0.0 {
                self.logarithms.add(value.ln());
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.values.merge(other.values);
        self.logarithms.merge(other.logarithms);
    }

    /// `None` unless every value is positive.
    pub(crate) fn all_logarithms(&self) -> Option<Moments> {
        Some(self.logarithms).filter(|logarithms| logarithms.count > 0.0 && logarithms.count == self.values.count)
    }

    pub fn geometric_mean(&self) -> Option<f64> {
        Some(self.all_logarithms()?.mean.exp())
    }

    pub fn to_words(self) -> [f64; Self::WORDS] {
        let (a, b) = (self.values, self.logarithms);
        [a.count, a.mean, a.squares, b.count, b.mean, b.squares]
    }

    pub fn from_words([count, mean, squares, logarithms @ ..]: [f64; Self::WORDS]) -> Self {
        let values = Moments { count, mean, squares };
        let [count, mean, squares] = logarithms;
        Self { values, logarithms: Moments { count, mean, squares } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_offset_and_merging_lose_nothing() {
        let values = [4.0, 7.0, 13.0, 16.0].map(|value| 1e12 + value);
        let mut merged = Moments::of(values[..1].iter().copied());
        merged.merge(Moments::default());
        merged.merge(Moments::of(values[1..].iter().copied()));
        assert_eq!((merged.mean, merged.variance()), (1e12 + 10.0, Some(30.0)));
    }
}
