from minilearn.tables.terms.curve import Spline as Margin

NumberMargin = Margin
